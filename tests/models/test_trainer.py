"""Fine-tunes through transformers' Trainer, with the shipped thresholds."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import nonlin
from nonlin.measure.memory import allocated

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore")]

CLASSES, TOKENS = 8192, 128


def examples(count):
    """Prompts of several lengths are ignored, so that batches differ in their number of labels."""
    ids = torch.randint(64, (count, TOKENS), generator=torch.Generator().manual_seed(count))
    labels = ids.masked_fill(torch.arange(TOKENS) < ids[:, :1], -100)
    return [{"input_ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]


def accuracy(prediction):
    return {"accuracy": (prediction.predictions[:, :-1] == prediction.label_ids[:, 1:]).mean()}


def trainer_for(folder, prepare, lora=False, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": CLASSES, "use_cache": False}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    prepare(model := transformers.LlamaForCausalLM(config))
    if lora:
        model = get_peft_model(
            model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        )
    steps = {"max_steps": 4, "save_steps": 2, "eval_steps": 2, "logging_steps": 1}
    arguments = transformers.TrainingArguments(
        folder,
        **steps,
        **options,
        use_cpu=True,
        learning_rate=0.02,
        eval_strategy="steps",
        gradient_accumulation_steps=2,
        per_device_train_batch_size=4,
        disable_tqdm=True,
    )
    return transformers.Trainer(
        model,
        arguments,
        train_dataset=examples(32),
        eval_dataset=examples(8),
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
    )


def curve(trainer, **options):
    trainer.train(**options)
    keys = "loss", "grad_norm", "eval_loss", "eval_accuracy"
    return [
        float(entry[key]) for entry in trainer.state.log_history for key in keys if key in entry
    ]


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-3), ({"bf16": True}, 2e-2), ({"lora": True, "gradient_checkpointing": True}, 1e-3)],
    ids=["float32", "mixed precision", "LoRA with checkpointing"],
)
def test_the_curves_match_and_the_peak_falls(tmp_path, options, tolerance):
    trainers = [
        trainer_for(tmp_path / each.__name__, each, **options)
        for each in (nonlin.accelerate, nonlin.restore)
    ]
    ours, theirs = map(curve, trainers)
    assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance / 5)
    batch = transformers.default_data_collator(examples(4))
    peaks = [allocated(lambda t=t: t.training_step(t.model, dict(batch))).peak for t in trainers]
    assert peaks[0] < peaks[1] / 4


def test_resuming_goes_on_as_if_never_stopped(tmp_path):
    whole = curve(trainer_for(tmp_path, nonlin.accelerate))
    resumed = trainer_for(tmp_path, nonlin.accelerate)
    assert curve(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-2")) == pytest.approx(
        whole
    )

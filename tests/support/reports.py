"""A report with whatever content a test needs."""

from dataclasses import dataclass, field

from nonlin.display import Report, Table

FRUIT = Table("Fruit", ["name", "count"], [["apple", 1200], ["fig", 3]], notes=["Counted twice."])


@dataclass
class FixedReport(Report):
    table: Table = FRUIT
    data: dict = field(default_factory=lambda: {"apple": 1200})

    def to_dict(self):
        return self.data

    def tables(self):
        return [self.table]

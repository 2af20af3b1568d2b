"""Dense float32 matrix products on the CPU, with any formula as their epilogue.

`engines` says who computes a product. For the generated one, `blocking` cuts it into tasks and
panels, `launch` calls it, and `kernel` builds its code.
"""

from nonlin.kernels.matmul import engines
from nonlin.kernels.matmul.blocking import RUN, even_parts
from nonlin.kernels.matmul.launch import Epilogue, addmm

__all__ = ["RUN", "Epilogue", "addmm", "engines", "even_parts"]

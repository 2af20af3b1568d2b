"""Dense float32 matrix products on the CPU, with any formula as their epilogue.

`engines` chooses the implementation. For the generated kernel, `blocking` splits the product into
tasks and panels, `kernel` builds the code, and `launch` calls it.
"""

from nonlin.kernels.matmul import engines
from nonlin.kernels.matmul.blocking import RUN, even_parts
from nonlin.kernels.matmul.launch import Epilogue, addmm

__all__ = ["RUN", "Epilogue", "addmm", "engines", "even_parts"]

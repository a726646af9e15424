"""The ``triton`` backend: kernels that form the basis in registers and hand it straight to the matrix units.

``ops`` and ``norm`` give them to torch, ``choice`` decides whether to use them, and ``compiled`` is their rival; these
load without Triton. Below them, ``launch`` sizes the work, ``tiles`` picks the tile shapes, and ``kernels`` is the
device code.
"""

"""The ``triton`` backend: kernels that form the basis in registers and hand it straight to the matrix units.

``ops`` registers them with torch, and ``choice`` decides whether to use them; both load without Triton. Below those,
``launch`` sizes the work, ``tiles`` picks the tile shapes, and ``kernels`` is the device code.
"""

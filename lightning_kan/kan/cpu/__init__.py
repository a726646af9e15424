"""The ``cpu`` backend: fused float32 kernels, compiled by Numba on first use.

``ops`` registers them with torch and is the only module here that loads without Numba. Below it, ``launch`` compiles
them and sizes the work, ``threads`` spreads it, ``passes`` is the forward and backward pass, and ``basis``, ``blocks``
and ``simd`` are what those are made of.
"""

"""Native CPU code: kernels are written in `language`, built by `compiler`, and strung together in a `program`."""

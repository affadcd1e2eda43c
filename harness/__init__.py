"""cgcheck: does an attention backend compute the same under CUDA graphs as it does eagerly?

The public surface is the `cgcheck` command, its pytest options, its file formats and the package
`cgcheck`. Everything in this package is private.
"""

__version__ = "0.1.0"

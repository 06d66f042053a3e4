"""The keys of annotations and attributes that one layer sets and another reads.

`docs/annotations.md` gives their values.
"""

# On a function.
LAYOUT_FREE = "layout_free_buffers"  # the places of the constants, whose layout is ours to choose
HAND_WRITTEN = "hand_written"  # a model's kernel holds a user's statements, whose indices may wrap
SCHEDULED = "tir.is_scheduled"  # it gets no schedule but its own

# On a block.
DIM_ALIGN = "buffer_dim_align"  # the strides that `storage_align` asks for
TENSORIZED = "tensorized"  # its calls touch only the regions that it declares

# On a loop.
PREFETCH = "software_prefetch"  # the places of the buffers to fetch ahead

# Of `Attr` statements, from a GPU's lowering to its code generation.
ASYNC_COPY = "async_copy"  # its copies into shared memory need not finish until they are awaited
AWAIT_COPIES = "await_copies"  # ends a group of those, and waits for all but so many groups

PRAGMA = "pragma_"  # the prefix of the keys that lowering turns into `Attr` statements

"""The search space of a kernel on a GPU. A rule leaves alone what another has bound."""

from tilewright.tuner.gpu.maps import bind_shared_loops, inline_maps, spread_maps
from tilewright.tuner.gpu.products import tile_products
from tilewright.tuner.gpu.rows import fuse_rows
from tilewright.tuner.rules.inlining import find_blocks

RULES = (find_blocks, inline_maps, bind_shared_loops, tile_products, fuse_rows, spread_maps)
PLAIN_RULES = (find_blocks, bind_shared_loops, spread_maps)  # for the schedule that checks others

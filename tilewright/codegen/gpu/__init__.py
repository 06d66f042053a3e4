"""From TIR that is lowered for a GPU to WGSL or PTX, and the routines that launch it."""

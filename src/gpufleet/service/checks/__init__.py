"""The checks of `gpufleet doctor`. Each is a generator of findings, and changes nothing."""

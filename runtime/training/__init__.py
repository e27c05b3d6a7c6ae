"""The parts of `Trainer`: the graphs that it builds, its step, its checkpoints and a loop over epochs."""

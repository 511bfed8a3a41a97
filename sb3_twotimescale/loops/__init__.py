"""The learning loops as kernels. They end with the same weights as the step-by-step loops in ``core``."""

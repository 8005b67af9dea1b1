SWEEP_RATES = (1e-4, 2e-4, 3e-4, 5e-4, 7e-4, 1e-3, 2e-3, 3e-3)
SWEEP_SEEDS = (0, 1, 2, 3)
SWEEP_STEPS = 100_000

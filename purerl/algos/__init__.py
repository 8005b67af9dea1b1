"""PPO, A2C, SAC, reward signals and cloning, as pure updates."""

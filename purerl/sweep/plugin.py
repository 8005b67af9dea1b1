"""The entry that Hydra finds as `hydra_plugins.purerl_launcher`."""

from hypothesis import HealthCheck, settings

# Seeded and untimed, so that a run depends on neither luck nor load.
settings.register_profile(
    "bento",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("bento")

import pkgutil

from hasty.sitecustomize import ANYWHERE, ON_THE_CPU


def test_the_settings_that_hurry_the_judges_exist():
    """Python passes over an error in a sitecustomize, and the suite would only be slower."""
    assert all(pkgutil.resolve_name(f"kernelagent.sandbox.{name}") for name in ANYWHERE | ON_THE_CPU)

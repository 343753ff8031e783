"""Start a script under the guard, and collect the events of its processes."""

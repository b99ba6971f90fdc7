"""A real worker whose steps are quick stand-ins. `python -m tests.support.standin --pool POOL` runs one."""

"""`distrt plan`: estimates a job's memory, transfers and time by running its script without data.

planner.py      the entry point, which builds the plan's JSON
runner.py       runs the script in forked processes, one for each rank that is planned
fake_world.py   turns such a process into a fake rank
observer.py     records its allocations, kernels and transfers
rank_groups.py  finds the ranks that behave alike, so that only one of them runs
memory.py       peak memory, and what it is used for
costs.py        the time of one kernel or transfer, from the table in devices.py
clock.py        the time of a step, with overlap and waiting
report.py       the plan as text
measure.py      measures a real job's devices, for `distrt doctor --devices`
device_file.py  writes that measurement into a table of devices
"""

"""`distrt verify`: compares a script's values on N ranks with those on one rank.

Each rank of each run writes its own records, and the command compares them afterwards.

rank.py          runs the script on one rank, with the modules below set up
seeds.py         gives every run the same random numbers
files.py         keeps the script's saves, renames and removals away from the user's checkpoints
observer.py      decides which values to record, from the calls that the script makes
tensors.py       finds the tensors of a call, and remembers each one's sketch and origin
steps.py         counts the steps, and stops the script after the last
sketches.py      a few numbers that stand for a tensor in any layout
perturbation.py  adds rounding errors to a run on one rank, to see how far they carry
records.py       the files that the ranks write, and a run as they describe it together
comparison.py    finds the first value that differs by more than rounding
report.py        the outcome as text
"""

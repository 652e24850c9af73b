"""The code of gpu-check.sh. The modules that start the stages need only the standard library."""

"""The ops, one file per family. None of them communicates."""

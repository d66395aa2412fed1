"""The records that cross a process or the disk. They import nothing else of ours."""

"""What a process that runs untrusted code may still do."""

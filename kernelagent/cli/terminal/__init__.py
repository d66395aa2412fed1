"""What people see in a terminal, and the plain lines that take its place in a pipe."""

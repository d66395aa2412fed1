"""The process that holds one candidate. It never sees an expected output."""

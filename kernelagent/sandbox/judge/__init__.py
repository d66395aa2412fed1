"""The process that holds the reference and decides the verdict. It never imports a candidate."""

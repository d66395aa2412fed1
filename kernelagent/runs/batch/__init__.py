"""The record of a batch: a manifest, one ordinary run for each task, and the summary that follows from them."""

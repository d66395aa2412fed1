"""What judge and worker both use, so that baselines and candidates are treated alike."""

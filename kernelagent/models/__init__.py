"""From a live model to a task. The one package that runs torch in the user's process; the CLI never imports it."""

"""Tables, figures and the HTML page. They read saved results and nothing else."""

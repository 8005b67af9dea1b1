"""What is done with settings or a run other than training: check, bench, play, export, report."""

"""Reports: accuracies, text, tables and plots."""

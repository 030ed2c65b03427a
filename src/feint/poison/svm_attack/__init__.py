"""Points that raise an SVM's validation loss (Biggio, Nelson and Laskov, 2012)."""

"""One block of samples under attack, and the judge that decides it."""

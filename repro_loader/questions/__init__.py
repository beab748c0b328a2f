"""What training receives, and whether a change alters it. These use the runs and the ledger of the checks."""

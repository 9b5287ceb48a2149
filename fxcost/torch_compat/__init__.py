"""Every private torch API that fxcost relies on, behind a name of ours. Each has a test that it still exists."""

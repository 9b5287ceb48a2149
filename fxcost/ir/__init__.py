"""The tape that every pass reads, the results that passes leave on a graph, and a tape as a runnable graph."""

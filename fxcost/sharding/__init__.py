"""Following an axis through a graph, to prove what its parts compute when that axis is cut."""

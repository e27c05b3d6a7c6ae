"""Plans which nodes overlap on a GPU: a cost model, tasks made of nodes, and phases made of tasks."""

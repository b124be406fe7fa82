"""Who holds what: nodes, links, quota and money, in one transaction."""

"""Ray: starting it, placing roles on nodes, and supervising workers.

Ray reads some of its settings when it is imported, so these modules import it inside functions.
"""

"""Everything that touches Ray: starting it, placing roles on nodes, and supervising workers.

A *role* is a kind of worker, such as the actor, the critic or the rollout workers. A *slot* is one GPU of one
node. A *host* is the worker that represents a node.

Ray reads some of its settings when it is imported, so these modules import it inside functions.
"""

"""A site: the ranks behind a DDP or FSDP2 model, which together are one peer.

Every rank runs the same wrapper code on the same inputs, and so takes the same decisions. What
differs between the ranks passes through a *meeting*, and what the run says comes from rank 0, which
holds the real peer. Under FSDP2 each rank works on its own pieces of the tensors, and only rank 0's
host memory ever holds them whole. A process without DDP or FSDP2 is a site of one rank.

ranks       finding a model's site, and what its ranks do together
channel     meetings, and errors that all ranks raise
wires       messages and tensors between the ranks
cuts        which piece of a sharded tensor each rank holds
trees       taking nested state to rank 0 and back
peer        rank 0's peer, as every rank sees it
membership  joining and leaving
state       the replica's state, as other peers see it
weights     making the site's gradient the mean by the ranks' weights
split       dividing a leased batch among the ranks
early       passing reduced gradients on during the backward pass
"""

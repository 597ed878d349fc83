"""Control of routing: recording it, replaying it, and balancing it without a loss."""

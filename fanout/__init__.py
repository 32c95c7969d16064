"""Start distributed training on machines that you reach by SSH."""

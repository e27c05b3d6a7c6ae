"""What a pass is, and the pipeline that orders, checks and dumps passes."""

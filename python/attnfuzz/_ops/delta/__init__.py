"""The gated delta rule and KDA."""

"""What runs on the stand-in host, where this is the package `standin`. Standard library only."""

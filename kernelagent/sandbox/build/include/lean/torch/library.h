// Stands in for the header of this name in torch: operators are registered only through stock builds.

"""From a schema, a pattern or a grammar to the masks that the engine samples under."""

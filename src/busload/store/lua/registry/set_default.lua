-- In: {kind, name}

choose_default(args.kind, args.name)

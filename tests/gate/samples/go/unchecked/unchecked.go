package unchecked

func save() error { return nil }

func SaveAll() {
	save()
	save()
	save()
	save()
}
